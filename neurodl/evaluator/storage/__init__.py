"""Relations in memory, complete or growing, with the views and indexes through which atoms read them."""
