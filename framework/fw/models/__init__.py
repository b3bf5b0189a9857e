"""Hugging Face models."""

from fw.models.language_models import CausalLM, Seq2SeqLM

__all__ = ["CausalLM", "Seq2SeqLM"]
