import sys

from otel_rl_trace.cli import main

sys.exit(main())
