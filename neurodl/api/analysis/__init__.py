"""The analyses behind `neurodl eval`, `review` and `diff`: scoring results, selecting answers, comparing runs."""
