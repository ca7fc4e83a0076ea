//! The tree of classes of a hierarchical softmax.

use crate::schema::MessageSchema;

messages! {
    /// An inner node. Its branches are its children and then its classes, and have the rows from `offset` on.
    NodeProto {
        1 children: Vec<NodeProto>,
        2 word_ids: Vec<i32>,
        3 offset: Option<i32>,
        4 name: Option<String>,
        5 scores: Vec<f32>,
    }
    /// A whole tree.
    TreeProto {
        1 root_node: Option<NodeProto>,
    }
    /// A tree as the path to each class, with its number of rows.
    HierarchyProto {
        1 size: Option<i32>,
        2 paths: Vec<PathProto>,
    }
    PathProto {
        1 word_id: Option<i32>,
        2 path_nodes: Vec<PathNodeProto>,
    }
    /// A node's first row and number of branches, and the branch that a path takes.
    PathNodeProto {
        1 index: Option<i32>,
        2 length: Option<i32>,
        3 target: Option<i32>,
    }
}

pub(crate) const MESSAGES: &[&MessageSchema] =
    &[NodeProto::SCHEMA, TreeProto::SCHEMA, HierarchyProto::SCHEMA, PathProto::SCHEMA, PathNodeProto::SCHEMA];
