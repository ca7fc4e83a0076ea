"""The layers of `LayerModelHelper`, which offers each as a method: `model.FC(record, 64)`."""

import sys

from caffe2.python.layers import _dense, _kernels, _losses, _records, _sampling, _sparse, _weighting, functional, layers

# Caffe2 had a module for each layer, and programs import them by those names.
_FORMER_MODULES = {
    _dense: """add_bias batch_normalization conv dropout fc fc_with_bootstrap fc_without_bias layer_normalization
        pairwise_similarity""",
    _kernels: "arc_cosine_feature_map random_fourier_features semi_random_features",
    _losses: """batch_huber_loss batch_lr_loss batch_mse_loss batch_sigmoid_cross_entropy_loss batch_softmax_loss
        bpr_loss label_smooth margin_rank_loss""",
    _records: "concat feature_sparse_to_dense gather_record select_record_by_context split",
    _sampling: "last_n_window_collector reservoir_sampling sampling_train sampling_trainable_mixin uniform_sampling",
    _sparse: """bucket_weighted build_index merge_id_lists position_weighted sparse_dropout_with_replacement
        sparse_feature_hash sparse_itemwise_dropout_with_replacement sparse_lookup""",
    _weighting: "adaptive_weight blob_weighted_sum constant_weight homotopy_weight",
    functional: "",
}

for _family, _modules in _FORMER_MODULES.items():
    for _name in _modules.split():
        sys.modules[f"{__name__}.{_name}"] = globals()[_name] = _family
    for _name, _value in vars(_family).items():
        is_layer = isinstance(_value, type) and issubclass(_value, layers.ModelLayer)
        if is_layer and _value.__module__ == _family.__name__ and not _name.startswith("_"):
            layers.register_layer(_name, _value)
