"""Each engine called directly, as its own documentation shows, on one thread.

Open a `Model` on an engine first, so that its telemetry is off when it is imported here.
"""

from collections.abc import Callable
from typing import Any

from pointmill.runtime.forms import Form
from pointmill.runtime.tensors import Arrays

Call = Callable[[], Any]


def onnxruntime(form: Form, inputs: Arrays) -> Call:
    from onnxruntime import InferenceSession, SessionOptions

    (options := SessionOptions()).intra_op_num_threads = 1
    session = InferenceSession(form.file, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def openvino(form: Form, inputs: Arrays) -> Call:
    from openvino import compile_model

    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = compile_model(form.file, "CPU", config)
    return lambda: compiled(inputs)


def paddle(form: Form, inputs: Arrays) -> Call:
    from paddle import inference

    (config := inference.Config(str(form.file), str(form.params))).disable_glog_info()
    config.set_cpu_math_library_num_threads(1)
    predictor = inference.create_predictor(config)
    feeds = {predictor.get_input_handle(name): array for name, array in inputs.items()}
    names = predictor.get_output_names()

    def call() -> Any:
        for feed, array in feeds.items():
            feed.copy_from_cpu(array)
        predictor.run()
        return [predictor.get_output_handle(name).copy_to_cpu() for name in names]

    return call


def tensorflow(form: Form, inputs: Arrays) -> Call:
    from tensorflow import saved_model

    loaded = saved_model.load(form.file.parent)
    return lambda: [o.numpy() for o in loaded.signatures["serving_default"](**inputs).values()]


def litert(form: Form, inputs: Arrays) -> Call:
    from ai_edge_litert.interpreter import Interpreter

    (interpreter := Interpreter(str(form.file), num_threads=1)).allocate_tensors()
    feeds = {port["index"]: inputs[port["name"]] for port in interpreter.get_input_details()}
    outputs = [port["index"] for port in interpreter.get_output_details()]

    def call() -> Any:
        for index, array in feeds.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def tvm(form: Form, inputs: Arrays) -> Call:
    from tvm import cpu, relax, runtime

    main = relax.VirtualMachine(runtime.load_module(str(form.file)), cpu())["main"]
    return lambda: [output.numpy() for output in main(*map(runtime.tensor, inputs.values()))]


def treelite(form: Form, inputs: Arrays) -> Call:
    from treelite import frontend, gtil

    trees = frontend.load_lightgbm_model(form.file)
    return lambda: gtil.predict(trees, inputs["data"], nthread=1)
