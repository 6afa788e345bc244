"""Small models in the formats that the reference data lacks."""

import numpy as np
import onnx
import yaml
from onnx import TensorProto, helper, numpy_helper

LABELS = ["red", "green", "blue", "=dark"]
COLOUR_WEIGHTS = np.array([[4, 0, 0, -1], [0, 4, 0, -1], [0, 0, 4, -1]], np.float32)


def write_onnx(path, nodes, inputs, outputs, **weights):
    """`nodes` are (operator, inputs, output[, attributes]). Ports map names to float32 shapes."""

    def ports(shapes):
        return [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in shapes.items()]

    graph = helper.make_graph(
        [helper.make_node(op, ins.split(), [out], **dict(*rest)) for op, ins, out, *rest in nodes],
        "test",
        ports(inputs),
        ports(outputs),
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def write_adder(path):
    ports = {"a": ["n", 3], "b": [3]}, {"sum": ["n", 3], "product": ["n", 3]}
    return write_onnx(path, [("Add", "a b", "sum"), ("Mul", "a b", "product")], *ports)


def write_relax(path):
    """`main(x, bias)` gives relu(x + bias) and x * x, for any number of rows."""
    import tvm
    from tvm import relax

    rows = tvm.tirx.Var("n", "int64")
    x = relax.Var("x", relax.TensorType([rows, 4], "float32"))
    bias = relax.Var("bias", relax.TensorType([4], "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x, bias]):
        builder.emit_func_output([relax.op.nn.relu(x + bias), x * x])
    tvm.compile(builder.get(), target="llvm").export_library(str(path))
    return path


def write_tree_library(path, lightgbm_model):
    import tl2cgen
    import treelite

    trees = treelite.frontend.load_lightgbm_model(lightgbm_model)
    tl2cgen.export_lib(trees, toolchain="gcc", libpath=path, options=["-O0"])
    return path


def write_paddle(folder, layer, shapes):
    """As `inference.json` and `inference.pdiparams`."""
    import paddle

    specs = [paddle.static.InputSpec(shape, "float32", name) for name, shape in shapes.items()]
    paddle.jit.save(
        paddle.jit.to_static(layer, input_spec=specs, full_graph=True), str(folder / "inference")
    )
    return folder


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "inference.yml").write_text(yaml.safe_dump(config, sort_keys=False))
    return folder


def classifier_config(labels=LABELS, resize=40, crop=32, topk=2):
    """In the layout that PaddleX exports."""
    scaling = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225], "order": ""}
    steps = [
        {"ResizeImage": {"resize_short": resize}},
        {"CropImage": {"size": crop}},
        {"NormalizeImage": {"channel_num": 3, "scale": "1./255.", **scaling}},
        {"ToCHWImage": None},
    ]
    return {
        "Global": {"model_name": "PP-LCNet_x1_0"},
        "Hpi": {"backend_configs": {"paddle_infer": {"trt_dynamic_shapes": {"x": [[1, 3]]}}}},
        "PreProcess": {"transform_ops": steps},
        "PostProcess": {"Topk": {"topk": topk, "label_list": labels}},
    }


def write_colour_onnx(folder, batch="n"):
    """A classifier that goes by an image's mean colour."""
    nodes = [
        ("ReduceMean", "x", "colour", {"axes": [2, 3], "keepdims": 0}),
        ("MatMul", "colour weights", "logits"),
        ("Softmax", "logits", "scores"),
    ]
    ports = {"x": [batch, 3, 32, 32]}, {"scores": [batch, 4]}
    write_onnx(folder / "inference.onnx", nodes, *ports, weights=COLOUR_WEIGHTS)
    return write_config(folder, classifier_config())


def write_colour_paddle(folder):
    import paddle

    class Colours(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear = paddle.nn.Linear(3, 4, bias_attr=False)
            self.linear.weight.set_value(COLOUR_WEIGHTS)

        def forward(self, x):
            return paddle.nn.functional.softmax(self.linear(x.mean([2, 3])))

    write_paddle(folder, Colours(), {"x": [None, 3, 32, 32]})
    return write_config(folder, classifier_config())
