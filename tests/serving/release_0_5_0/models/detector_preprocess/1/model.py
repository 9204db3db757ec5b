from trtship.serving.triton.steps import Preprocess as TritonPythonModel  # noqa: F401
