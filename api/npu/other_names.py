"""The adapter's names that concern only an NPU, by module. Scripts import many that they never use."""

from __future__ import annotations

_BRIDGE, _NPU, _DEVICE = "npu_bridge", "npu_bridge.estimator.npu", "npu_device"

# The modules that hold the generated ops, under each of their names.
RAW_OPS = {
    "gen_npu_ops": (
        *(_DEVICE, f"{_DEVICE}.npu_device", f"{_BRIDGE}.estimator.npu_ops"),
        *(f"{_NPU}.{name}" for name in ("npu_dynamic_rnn", "npu_loss_scale_optimizer", "npu_optimizer")),
        *(f"{_BRIDGE}.tbe.npu_cube_ops", f"{_BRIDGE}.tbe.npu_vector_ops"),
    ),
    "gen_npu_cpu_ops": (
        *(f"{_BRIDGE}.npu_cpu.{name}" for name in ("lru_cache", "npu_cpu_ops")),
        *(f"{_BRIDGE}.experimental.{name}" for name in ("dataset_ops", "file_constant", "image")),
    ),
    "gen_hccl_ops": (f"{_BRIDGE}.hccl.hccl_ops",),
    "gen_npu_image_ops": (f"{_BRIDGE}.image.image_ops",),
    "npu_aicore_ops": (f"{_BRIDGE}.estimator.npu_aicore_ops", f"{_BRIDGE}.experimental.get_shape"),
}
# These are accepted, named once, and ignored: functions, scopes and classes.
SETTINGS = {
    _BRIDGE: "npu_close",
    f"{_NPU}.npu_plugin": """init_op_compiler_cache_mode init_op_compiler_cache_dir init_debug_dir
        check_graph_run_mode npu_resource_init npu_resource_shutdown npu_close set_device_sat_mode""",
    f"{_NPU}.util": "set_op_tensor_max_range set_op_input_tensor_multi_dims set_op_tensor_max_size",
    _DEVICE: "set_device_sat_mode",
    f"{_DEVICE}.npu_device": "set_device_sat_mode close",
    f"{_DEVICE}.train.convert_dropout": "dropout_api_convert",
    f"{_DEVICE}.train.npu_convert": "npu_convert_api dropout_convert",
    f"{_DEVICE}.utils.npu_wrapper": "npu_functional_support",
}
SCOPES = {
    f"{_NPU}.npu_scope": """npu_variable_scope npu_stage_scope npu_mem_type_scope npu_weight_prefetch_scope
        op_specified_engine_scope npu_qos_label_scope subgraph_multi_dims_scope npu_optimizer_scope
        npu_recompute_scope npu_graph_slice_scope""",
    _DEVICE: "npu_recompute_scope",
    f"{_DEVICE}.utils.scope": "npu_optimizer_scope npu_gradients_scope npu_recompute_scope",
}
CONFIGS = {
    f"{_NPU}.npu_config": "GraphMemoryOptimizeConfig",
    f"{_DEVICE}.configs": "run_context_options",
    f"{_DEVICE}.configs.experimental": "",
    **{
        f"{_DEVICE}.configs.{module}": name
        for module, name in {
            "aoe_config": "NpuAoeConfig",
            "dump_config": "NpuDumpConfig",
            "experimental_config": "NpuExperimentalConfig",
            "logical_device_deploy_config": "LogicalDeviceDeployConfig",
            "memory_config": "MemoryConfig",
            "memory_optimize_config": "GraphMemoryOptimizeConfig",
            "model_deploy_config": "ModelDeployConfig",
            "multi_branches_config": "NpuMultiBranchesConfig",
            "npu_run_context_option": "NpuRunContextOptions",
            "profiling_config": "NpuProfilingConfig",
        }.items()
    },
}
_COLLECTIVES = "remote_read remote_ref_read remote_write remote_scatter_write"
_EMBEDDING = f"{_BRIDGE}.embedding"
# These raise when they are used. By what the error advises.
LACKING = {
    "use tf.nn.dynamic_rnn or a Keras layer": {
        f"{_NPU}.npu_dynamic_rnn": """DynamicAUGRU DYNAMIC_RNN_UNIDIRECTION DYNAMIC_RNN_BIDIRECTION
            DYNAMIC_RNN_REDIRECTIONAL""",
        f"{_BRIDGE}.estimator.npu_ops": "basic_lstm_cell",
    },
    "use a Keras Embedding layer, or tf.nn.embedding_lookup, with one of TensorFlow's optimizers": {
        _EMBEDDING: """EmbeddingAdamOptimizer EmbeddingAdagradOptimizer EmbeddingAdamWOptimizer
            EmbeddingSgdOptimizer EmbeddingRmspropOptimizer EmbeddingService es_initializer path_on_tf""",
        f"{_EMBEDDING}.embedding_optimizer": """AdamOptimizer AdagradOptimizer AdamWOptimizer SgdOptimizer
            RmspropOptimizer ExponentialDecayLR exponential_decay_lr""",
        f"{_EMBEDDING}.embedding_resource": "NpuEmbeddingResource",
        f"{_EMBEDDING}.embedding_service": """specified_ps_engine_scope EmbeddingVariableOption CounterFilter
            EsInitializer es_initializer check_common_init_params ESWorker""",
        f"{_EMBEDDING}.embedding_table_map_policy": """compare_initializer BaseTableMapPolicy
            NoneTableMapPolicy AutoMergeTableMapPolicy""",
        f"{_EMBEDDING}.tf_path": "path_on_tf",
        f"{_BRIDGE}.npu_cpu.lru_cache": "LruCache",
        f"{_BRIDGE}.npu_cpu.npu_cpu_ops": """embeddingrankid embedding_local_index host_feature_mapping
            device_feature_mapping host_feature_mapping_export host_feature_mapping_import""",
    },
    "use one of TensorFlow's optimizers": {
        f"{_BRIDGE}.estimator.npu_ops": "adam_apply_one_assign adam_apply_one_with_decay_assign",
        f"{_BRIDGE}.tbe.npu_vector_ops": "lamb_apply_optimizer_assign lamb_apply_weight_assign",
        f"{_DEVICE}.distribute": "grouping_gradients_apply grouping_broadcast",
        f"{_DEVICE}.distribute.weight_update_grouping": """GroupingVars grouping_gradients_apply
            grouping_broadcast""",
    },
    "use tf.data, tf.io and tf.image": {
        f"{_BRIDGE}.estimator.npu_ops": """outfeed_dequeue_op outfeed_enqueue_op stop_outfeed_dequeue_op
            channel_get_next""",
        f"{_NPU}.npu_hook": "NPULogOutfeedSessionHook NPUInfeedOutfeedSessionHook",
        f"{_BRIDGE}.experimental": "decode_image",
        f"{_BRIDGE}.experimental.dataset_ops": """NpuUnaryDataset MapDataset MapAndBatchDataset map
            map_and_batch""",
        f"{_BRIDGE}.experimental.file_constant": "file_constant",
        f"{_BRIDGE}.experimental.image": "decode_image",
        f"{_BRIDGE}.image.image_ops": "decode_and_resize_jpeg decode_and_crop_and_resize_jpeg",
        f"{_BRIDGE}.npu_cpu.npu_cpu_ops": "batch_enqueue dequeue dense_image_warp warp_affine_v2 resize_v2",
        f"{_DEVICE}.data.dataset_ops": "map map_and_batch",
    },
    "use allreduce, allgather or broadcast": {
        f"{_BRIDGE}.hccl.hccl_ops": f"{_COLLECTIVES} gather_all_to_all_v all_to_all_v all_to_all_v_c",
        f"{_DEVICE}.distribute.hccl_ops": _COLLECTIVES,
        f"{_NPU}.npu_plugin": """init_rdma_pool rdma_remote_register rdma_remote_init get_var_addr_and_size
            malloc_shared_memory get_rdma_cache""",
    },
    "use NPUBroadcastGlobalVariablesHook, or its callback": {
        f"{_NPU}.npu_callbacks": "broadcast_global_variables BroadcastGlobalVariablesCallbackImpl",
        f"{_NPU}.npu_hook": "broadcast_global_variables",
        f"{_DEVICE}.distribute.npu_callbacks": "broadcast_registry broadcast_helper NpuBroadcastScopeContext",
    },
    "use npu_config_proto for each session, or global_options()": {
        f"{_NPU}.npu_config": "set_npu_default_config decorator_tf_session",
        f"{_BRIDGE}.npu_init": "decorator_tf_session",
        f"{_DEVICE}.compat.v1": "SessionConfigBuilder",
        f"{_DEVICE}.compat.utils": "SessionConfigBuilder",
        f"{_DEVICE}.configs.npu_config": "NpuConfig",
        f"{_DEVICE}.configs.option_base": "OptionValue DeprecatedValue NpuBaseConfig",
    },
    "it is a kernel of the NPU's; write it in TensorFlow's ops": {
        f"{_BRIDGE}.estimator.npu_aicore_ops": """fast_gelu_v2 lru_cache_v2 nonzero nonzerowithvalue
            layer_norm prod_env_mat_a prodvirialsea prodforcesea tabulatefusionsea tabulatefusionseagrad
            tabulatefusion tabulatefusiongrad""",
        f"{_BRIDGE}.estimator.npu_ops": "scatter_elements k_means_centroids npu_onnx_graph_op",
        f"{_BRIDGE}.experimental": "getshape",
        f"{_BRIDGE}.experimental.get_shape": "getshape",
        f"{_BRIDGE}.npu_cpu.npu_cpu_ops": """randomchoicewithmask ocr_recognition_pre_handle
            ocr_detection_pre_handle ocr_identify_pre_handle batch_dilate_polys ocr_find_contours
            ocr_detection_post_handle resize_and_clip_polys non_zero_with_value_shape""",
        f"{_BRIDGE}.tbe.npu_cube_ops": "deformable_conv2d",
        f"{_BRIDGE}.tbe.npu_vector_ops": "PReLU",
    },
    "it is a part of the adapter's own workings; remove the call": {
        _BRIDGE: "npu_bridge_handle",
        f"{_BRIDGE}.tf_adapter": "",
        f"{_BRIDGE}.helper.helper": "version",
        f"{_BRIDGE}.estimator.npu_ops": "DEFAULT_GRAPH_SEED",
        f"{_BRIDGE}.estimator.npu_aicore_ops": "DEFAULT_GRAPH_SEED",
        f"{_BRIDGE}.experimental.hccl": "hccl_graph_adp_ctypes c_str",
        f"{_NPU}.npu_common": "JobInfo JobConfig DeviceInfo NPUBasics",
        f"{_NPU}.npu_convert_dropout": "dropout_call",
        f"{_NPU}.npu_estimator": "no_check_override",
        f"{_NPU}.npu_saver": "NPUBulkSaverBuilder",
        f"{_NPU}.npu_strategy": "NPUExtended",
        f"{_NPU}.util": """check_not_none check_positive_integer check_nonnegative_integer check_bool_type
            convert_bool_to_int format_string check_profiling_options check_path check_aoe_mode register_func
            create_or_get_var fair_division GradDivisionItem add_grads_and_vars get_gid_by_grad
            get_gid_by_weight get_all_grad_item npu_compile global_dict_init set_value get_value""",
        f"{_DEVICE}.npu_device": """NPU watch_op_register stupid_repeat set_cm_chief_worksize_env
            set_rank_table_file_env NpuCompatEagerFunc wrap_cpu_only_api""",
        f"{_DEVICE}.train.convert_dropout": "dropout_domask_grad grad_registry_list",
        f"{_DEVICE}.train.npu_convert": """parse_star_ver parse_range_version parse_version
            check_version_format parse_version_range verify_version judge_version_support api_func_convert""",
        f"{_DEVICE}.utils.file_deduplication": """PATTERN_0 PATTERN_1 get_file_hash remove_duplicate_files
            is_dump_graph""",
        f"{_DEVICE}.utils.npu_wrapper": """npu_symbol_register get_npu_symbol_from_name
            get_one_name_for_npu_symbol NpuOpLambda""",
    },
}
