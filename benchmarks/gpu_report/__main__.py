import sys

from benchmarks.gpu_report.command import main

sys.exit(main())
