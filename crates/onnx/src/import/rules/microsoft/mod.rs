//! The fused nodes that ONNX Runtime's optimiser writes, in the domain `com.microsoft`.
//!
//! Each becomes the operators that standard nodes become, so a model that has them is exported as standard ONNX.

mod attention;
mod fused;
mod grouped_attention;
mod norms;
mod quantized;

use super::Rules;

pub(super) const DOMAIN: &str = "com.microsoft";

pub(super) const RULES: &[Rules] =
    &[attention::RULES, fused::RULES, grouped_attention::RULES, norms::RULES, quantized::RULES];

/// The nodes that ONNX Runtime has in the standard domain, although ONNX does not have them or has dropped them.
pub(super) const IN_STANDARD_DOMAIN: &[&str] = &["Affine", "ImageScaler", "SimplifiedLayerNormalization"];
