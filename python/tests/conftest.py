import signal

# A shell's background job starts with Ctrl-C ignored, and some tests send it to themselves.
signal.signal(signal.SIGINT, signal.default_int_handler)
