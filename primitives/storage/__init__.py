"""Programs as JSON. Nothing stored is trusted: loading builds the program anew, under the ops' own rules."""
