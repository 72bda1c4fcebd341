"""The path under which pickles of spconv 2.x name cumm's classes."""
