//! Caffe2 and ONNX messages, in protobuf's binary and text formats.
//!
//! Each message is a plain struct. Fields that this crate does not know survive a round trip, and so do
//! strings that are not UTF-8 (see [`string_from_bytes`]): published models hold both.
//!
//! ```
//! use demitasse_proto::{Message, NetDef, OperatorDef};
//!
//! let net = NetDef { op: vec![OperatorDef::new("Elu", ["x"], ["y"]).with("alpha", 0.5)], ..NetDef::default() };
//! assert_eq!(NetDef::decode(&net.encode())?, net);
//! assert_eq!(NetDef::from_text(&net.to_text())?, net);
//! # Ok::<(), demitasse_proto::Error>(())
//! ```

#![forbid(unsafe_code)]

#[macro_use]
mod schema;

mod build;
pub mod caffe;
mod caffe2;
mod descriptor;
mod error;
mod field;
mod hierarchy;
mod lexer;
mod memory;
mod metanet;
pub mod onnx;
mod stream;
mod strings;
mod text;
mod tree;
mod value;
mod wire;

pub use build::{ArgumentElement, ArgumentValue};
pub use caffe2::*;
pub use descriptor::file_descriptor;
pub use error::{Error, Result};
pub use hierarchy::{HierarchyProto, NodeProto, PathNodeProto, PathProto, TreeProto};
pub use metanet::{BlobsMap, MetaNetDef, ModelInfo, NetsMap, PlansMap, StringMap};
pub use strings::{string_from_bytes, string_to_bytes};
pub use tree::{TextMessage, TextValue};

/// A protobuf message.
pub trait Message: schema::Reflect + Default {
    /// Reads the binary format.
    fn decode(bytes: &[u8]) -> Result<Self> {
        let mut message = Self::default();
        wire::merge(&mut message, &mut wire::Reader::new(bytes))
            .map_err(|error| error.inside(message.schema().name))?;
        Ok(message)
    }

    /// Writes the binary format.
    fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(wire::message_length(self));
        wire::write_message(self, &mut bytes);
        bytes
    }

    /// Reads the text format.
    fn from_text(text: &str) -> Result<Self> {
        let mut message = Self::default();
        text::parse(&mut message, text)?;
        Ok(message)
    }

    /// Writes the text format, which has no way to carry unknown fields.
    fn to_text(&self) -> String {
        text::print(self)
    }
}
