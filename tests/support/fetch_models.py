"""The real models that the tests use. Run it to download them while the network is in reach."""

from tokenloom import Config
from tokenloom.engine.models.checkpoint import Checkpoint

SMOL, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
FLAN_T5, WHISPER = "google/flan-t5-small", "openai/whisper-tiny"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

if __name__ == "__main__":
    for model in SMOL, DISTILGPT2, FLAN_T5, WHISPER, SMOLVLM, MINILM, E5, MS_MARCO:
        Checkpoint.open(Config(model)).weight_files()
