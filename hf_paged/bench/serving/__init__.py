"""One server under one load: the workloads, the systems that compete, and a real or a virtual clock."""
