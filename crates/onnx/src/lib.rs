//! ONNX models as graphs, and back.

mod export;
mod import;

pub use export::{Dialect, Lowered, Terminal, lower_graph};
pub use import::{Description, ExternalData, IMPLICIT_ROUNDING, Imported, import_onnx, importable_operators};
