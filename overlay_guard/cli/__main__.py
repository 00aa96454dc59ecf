from overlay_guard.cli import main

raise SystemExit(main())
