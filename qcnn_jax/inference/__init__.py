"""Using a trained run: prediction and export."""
