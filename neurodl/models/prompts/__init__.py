"""Language-model requests: their templates and cache-key form, the text sent to models, and the parsing of replies."""
