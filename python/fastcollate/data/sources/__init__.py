"""Where rows come from: sequences, Arrow tables, datasets and streams."""
