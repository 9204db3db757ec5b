from trtship.serving.triton.steps import Postprocess as TritonPythonModel  # noqa: F401
