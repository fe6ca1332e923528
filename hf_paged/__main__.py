from hf_paged.cli import main

raise SystemExit(main())
