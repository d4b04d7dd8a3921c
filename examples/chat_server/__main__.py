import argparse

import uvicorn

from examples.chat_server.app import app

parser = argparse.ArgumentParser(prog="python -m examples.chat_server", description="A chat with a Stop button.")
parser.add_argument("--port", type=int, default=8000)
uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port, access_log=False)
