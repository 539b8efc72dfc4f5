"""Editor support: the formatter and the language server. Running a program imports none of it."""
