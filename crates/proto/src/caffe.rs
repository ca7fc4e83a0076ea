//! The part of Caffe 1's messages that holds the weights of a `.caffemodel`. Its layers are read from the `.prototxt`.

messages! {
    NetParameter {
        /// The layers of a file from before 2015.
        2 layers: Vec<V1LayerParameter>,
        100 layer: Vec<LayerParameter>,
    }
    LayerParameter {
        1 name: Option<String>,
        7 blobs: Vec<BlobProto>,
    }
    V1LayerParameter {
        /// The layer of a file from before 2014.
        1 layer: Option<V0LayerParameter>,
        4 name: Option<String>,
        6 blobs: Vec<BlobProto>,
    }
    V0LayerParameter {
        1 name: Option<String>,
        50 blobs: Vec<BlobProto>,
    }
    /// A tensor. Older files give four sizes in place of `shape`.
    BlobProto {
        1 num: Option<i32>,
        2 channels: Option<i32>,
        3 height: Option<i32>,
        4 width: Option<i32>,
        5 data: Vec<f32> [packed()],
        7 shape: Option<BlobShape>,
        8 double_data: Vec<f64> [packed()],
    }
    BlobShape {
        1 dim: Vec<i64> [packed()],
    }
}

impl NetParameter {
    /// The name and the weights of each layer, in whichever edition of the format they stand.
    pub fn into_weights(self) -> impl Iterator<Item = (String, Vec<BlobProto>)> {
        let old = self.layers.into_iter().map(|layer| match layer.layer {
            Some(oldest) => (oldest.name, oldest.blobs),
            None => (layer.name, layer.blobs),
        });
        let new = self.layer.into_iter().map(|layer| (layer.name, layer.blobs));
        old.chain(new).filter(|(_, blobs)| !blobs.is_empty()).map(|(name, blobs)| (name.unwrap_or_default(), blobs))
    }
}
