"""Runs a shell command as a write."""

import sys

import agentfsm as fsm

shell = fsm.write(lambda command: fsm.run_process_sync(command, shell=True), name="shell")
fsm.Run().execute_sync(shell, sys.argv[1])
