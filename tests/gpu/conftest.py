import sys

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]  # The stand-in needs Triton.
