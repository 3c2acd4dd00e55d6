"""The protobuf schema of the configuration. It is built at run time, so it needs no protoc and fits any protobuf.

Names and numbers of fields are TensorFlow's (tensorflow/core/protobuf/tpu); a test compares them. Names of nested
messages appear in neither encoding, so they are ours. The pool is private: TensorFlow may share the process.
"""

from typing import NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


class Field(NamedTuple):
    number: int
    type: str = "float"
    keyword: str | None = None  # the optimizer class's name for this field, if it differs
    repeated: bool = False
    oneof: str | None = None


class Optimizer(NamedTuple):
    number: int
    name: str | None  # the name of its class in er.optimizers, or None if it is not supported
    fields: dict[str, Field]


_L1_L2 = {"l1": Field(1, keyword="l1_regularization_strength"), "l2": Field(2, keyword="l2_regularization_strength")}
_BETAS = {"beta1": Field(3, keyword="beta_1"), "beta2": Field(4, keyword="beta_2"), "epsilon": Field(5)}
_MOMENTUM = {"momentum": Field(1), "use_nesterov": Field(2, "bool")}
_RMS_PROP = {"rho": Field(1), "momentum": Field(2), "epsilon": Field(3)}

OPTIMIZERS = {
    "adagrad": Optimizer(3, "Adagrad", {}),
    "stochastic_gradient_descent": Optimizer(4, "SGD", {}),
    "ftrl": Optimizer(
        5,
        "FTRL",
        {
            **_L1_L2,
            "lr_power": Field(3, keyword="learning_rate_power"),
            "multiply_linear_by_lr": Field(6, "bool", "multiply_linear_by_learning_rate"),
            "beta": Field(7),
            "allow_zero_accumulator": Field(8, "bool"),
        },
    ),
    "adam": Optimizer(
        6,
        "Adam",
        {**_BETAS, "use_non_lazy_adam": Field(8, "bool"), "use_sum_inside_sqrt": Field(10, "bool", "sum_inside_sqrt")},
    ),
    "momentum": Optimizer(8, "Momentum", _MOMENTUM),
    "rms_prop": Optimizer(9, "RMSProp", _RMS_PROP),
    "centered_rms_prop": Optimizer(10, "CenteredRMSProp", _RMS_PROP),
    "mdl_adagrad_light": Optimizer(
        11,
        "MDLAdagradLight",
        {
            "l2": Field(1),
            "lr_power": Field(2),
            "min_servable_mdl_benefit": Field(3),
            "mdl_mix_in_margin": Field(4),
            "mdl_benefit_rampup_coeff": Field(5),
            "mdl_min_weight": Field(6),
            "benefit_revisit_scale": Field(7),
            "max_event_benefit": Field(8),
            "max_total_benefit": Field(9),
            "mdl_hard_limit": Field(10),
            "hard_limit_min_benefit": Field(11, "bool"),
            "mdl_regularize": Field(12, "bool"),
        },
    ),
    "adadelta": Optimizer(12, "Adadelta", {"rho": Field(1), "epsilon": Field(2)}),
    "proximal_adagrad": Optimizer(14, "ProximalAdagrad", _L1_L2),
    "proximal_yogi": Optimizer(21, "ProximalYogi", {**_L1_L2, **_BETAS}),
    "frequency_estimator": Optimizer(
        23,
        "FrequencyEstimator",
        {"tau": Field(1), "max_delta": Field(2), "outlier_threshold": Field(3), "weight_exponent": Field(4)},
    ),
    "adagrad_momentum": Optimizer(
        26, "AdagradMomentum", {**_MOMENTUM, "exponent": Field(3), "beta2": Field(4), "epsilon": Field(5)}
    ),
    # These are listed only so that the error that refuses them can name them.
    "bounded_adagrad": Optimizer(19, None, {}),
    "online_yogi": Optimizer(20, None, {}),
    "user_defined_program": Optimizer(24, None, {}),
    "assign": Optimizer(25, None, {}),
    "lion": Optimizer(29, None, {}),
    "frequency_aware_adagrad": Optimizer(30, None, {}),
}

_MESSAGES = {
    "TPUEmbeddingConfiguration": {
        "table_descriptor": Field(1, "TableDescriptor", repeated=True),
        "mode": Field(2, "Mode"),
        "batch_size_per_tensor_core": Field(3, "int32"),
        "num_hosts": Field(4, "int32"),
        "num_tensor_cores": Field(5, "int32"),
        "sharding_strategy": Field(6, "ShardingStrategy"),
        "pipeline_execution_with_tensor_core": Field(7, "bool"),
        "profile_data_directory": Field(9, "string"),
        "feature_descriptor": Field(10, "FeatureDescriptor", repeated=True),
        "spmd_sharding": Field(11, "SpmdSharding"),
    },
    "TableDescriptor": {
        "name": Field(1, "string"),
        "vocabulary_size": Field(2, "int64"),
        "dimension": Field(3, "int32"),
        "num_features": Field(4, "int32"),
        "optimization_parameters": Field(5, "OptimizationParameters"),
    },
    "FeatureDescriptor": {
        "name": Field(1, "string"),
        "table_id": Field(2, "int32"),
        "input_shape": Field(3, "int32", repeated=True),
    },
    "SpmdSharding": {
        "enabled": Field(1, "bool"),
        "num_cores_per_replica": Field(2, "int32"),
        "use_manual_partitioning": Field(3, "bool"),
        "use_shardy_partitioner": Field(4, "bool"),
    },
    "OptimizationParameters": {
        "clipping_limits": Field(2, "ClippingLimits"),
        "gradient_clipping_limits": Field(7, "ClippingLimits"),
        "learning_rate": Field(13, "LearningRate"),
        "weight_decay_factor": Field(16),
        "gradient_accumulation_status": Field(17, "Status"),
        "hot_id_replication_configuration": Field(18, "HotIdReplication"),
        "multiply_weight_decay_factor_by_learning_rate": Field(22, "bool"),
        "simulated_quantization": Field(27, "SimulatedQuantization"),
        "low_dimensional_packing_status": Field(28, "Status"),
        **{name: Field(optimizer.number, name, oneof="optimizer") for name, optimizer in OPTIMIZERS.items()},
    },
    "LearningRate": {"constant": Field(1, oneof="rate"), "dynamic": Field(2, "DynamicLearningRate", oneof="rate")},
    "DynamicLearningRate": {"tag": Field(1, "int32")},
    "ClippingLimits": {"lower": Field(1, "FloatValue"), "upper": Field(2, "FloatValue")},
    "FloatValue": {"value": Field(1)},
    "SimulatedQuantization": {
        "enabled": Field(1, "bool"),
        "clipping_limits": Field(2, "ClippingLimits"),
        "num_buckets": Field(3, "int32"),
    },
    "HotIdReplication": {"status": Field(1, "HotIdStatus")},
    **{name: optimizer.fields for name, optimizer in OPTIMIZERS.items()},
}

ENUMS = {
    "Mode": ("UNSPECIFIED", "INFERENCE", "TRAINING", "BACKWARD_PASS_ONLY"),
    "ShardingStrategy": ("DIV_DEFAULT", "MOD"),
    "Status": ("UNSPECIFIED", "ENABLED", "DISABLED"),
    "HotIdStatus": ("UNSPECIFIED", "ENABLED", "DISABLED", "MIGRATION_ONLY"),
}


def _file() -> descriptor_pb2.FileDescriptorProto:
    file = descriptor_pb2.FileDescriptorProto(name="tpu_embedding.proto", syntax="proto3")
    for name, values in ENUMS.items():
        enum = file.message_type.add(name=f"{name}Scope").enum_type.add(name=name)  # protobuf scopes value names
        for number, value in enumerate(values):
            enum.value.add(name=value, number=number)
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, field in fields.items():
            _add_field(message, field_name, field)
    return file


def _add_field(message: descriptor_pb2.DescriptorProto, name: str, field: Field) -> None:
    added = message.field.add(name=name, number=field.number)
    added.label = added.LABEL_REPEATED if field.repeated else added.LABEL_OPTIONAL
    if field.type in _MESSAGES:
        added.type, added.type_name = added.TYPE_MESSAGE, f".{field.type}"
    elif field.type in ENUMS:
        added.type, added.type_name = added.TYPE_ENUM, f".{field.type}Scope.{field.type}"
    else:
        added.type = added.Type.Value(f"TYPE_{field.type.upper()}")
    if field.oneof:
        if not message.oneof_decl:  # no message has more than one oneof
            message.oneof_decl.add(name=field.oneof)
        added.oneof_index = 0


_pool = descriptor_pool.DescriptorPool()
_pool.Add(_file())
TPUEmbeddingConfiguration = message_factory.GetMessageClass(_pool.FindMessageTypeByName("TPUEmbeddingConfiguration"))
