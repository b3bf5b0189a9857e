"""What is done with a finished run or a model: evaluate, generate, predict and export."""

from fw.api.evaluate_run import evaluate
from fw.api.export_model import export
from fw.api.generate_text import generate
from fw.api.predict_labels import predict

__all__ = ["evaluate", "export", "generate", "predict"]
