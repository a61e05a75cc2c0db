"""GPT-2 in plain NumPy, with four custom ops and a decode step that is captured once."""
