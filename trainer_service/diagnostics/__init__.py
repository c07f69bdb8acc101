"""Why an agent does not learn: measurements of its experience, and the rules that judge them."""
