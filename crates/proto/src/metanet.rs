//! The messages in which a predictor database keeps its nets.

#![allow(non_snake_case, reason = "Python reaches the fields by these names")]

use crate::schema::MessageSchema;
use crate::{AOTConfig, NetDef, PlanDef, TensorBoundShapes};

messages! {
    /// What a model is called.
    ModelInfo {
        1 project: Option<String>,
        2 modelClass: Option<String>,
        3 version: Option<String>,
        4 predictorType: Option<String> [default("SINGLE_PREDICTOR")],
        5 modelId: Option<String>,
    }
    BlobsMap {
        1 key: Option<String> [required()],
        2 value: Vec<String>,
    }
    NetsMap {
        1 key: Option<String> [required()],
        2 value: Option<NetDef> [required()],
    }
    PlansMap {
        1 key: Option<String> [required()],
        2 value: Option<PlanDef> [required()],
    }
    StringMap {
        1 key: Option<String> [required()],
        2 value: Option<String> [required()],
    }
    /// A model's nets and the names of its blobs, each listed under its role.
    MetaNetDef {
        1 blobs: Vec<BlobsMap>,
        2 nets: Vec<NetsMap>,
        3 modelInfo: Option<ModelInfo>,
        4 plans: Vec<PlansMap>,
        5 applicationSpecificInfo: Vec<StringMap>,
        6 blobsOrder: Vec<String>,
        7 preLoadBlobs: Vec<String>,
        8 tensorBoundShapes: Option<TensorBoundShapes>,
        9 requestOnlyEmbeddings: Vec<String>,
        10 aotConfig: Option<AOTConfig>,
    }
}

pub(crate) const MESSAGES: &[&MessageSchema] =
    &[ModelInfo::SCHEMA, BlobsMap::SCHEMA, NetsMap::SCHEMA, PlansMap::SCHEMA, StringMap::SCHEMA, MetaNetDef::SCHEMA];
