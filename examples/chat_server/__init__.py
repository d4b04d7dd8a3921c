"""A support chat with a Stop button: `python -m examples.chat_server`. Its model is scripted."""
