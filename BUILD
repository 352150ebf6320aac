package(default_visibility = ["//visibility:public"])

# As in compile.mk, the sources that include TensorFlow's headers are compiled in two unity files.
UNITY_SOURCES = {
    "kernels": glob(["cc/kernels/**/*.cc"]),
    "ops": glob(["cc/ops/*.cc"]) + glob(["cc/accelerate/*.cc"]),
}

[
    genrule(
        name = "generate_unity_" + name,
        outs = ["unity_" + name + ".cc"],
        cmd = "printf '#include \"%s\"\\n' " + " ".join(sources) + " > $@",
    )
    for name, sources in UNITY_SOURCES.items()
]

# For linking the ops into a C++ server, which brings TensorFlow itself.
cc_library(
    name = "ops",
    srcs = ["unity_" + name + ".cc" for name in UNITY_SOURCES] + glob(
        ["cc/core/**/*.cc", "cc/**/*.h"],
        exclude = ["cc/schedule_model/**"],
    ),
    # Highway includes each SIMD source in itself, once for each target.
    textual_hdrs = glob(["cc/core/**/*.cc"]) + UNITY_SOURCES["kernels"] + UNITY_SOURCES["ops"],
    copts = [
        "-std=c++17",
        "-O2",
        "-DNDEBUG",
        "-fvisibility=hidden",
        "-ftree-vectorize",
        "-fno-math-errno",
        "-ffp-contract=off",
    ],
    deps = ["@tensorflow//:headers"],
    alwayslink = True,
)

# For tf.load_op_library.
cc_binary(
    name = "libtf_sparse_ops.so",
    linkopts = ["-Wl,--version-script=$(location cc/exports.lds)"],
    linkshared = True,
    deps = [
        "cc/exports.lds",
        ":ops",
        "@tensorflow//:framework",
    ],
)
