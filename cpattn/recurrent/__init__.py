"""One rank's part of a recurrent layer: what it sends to the later holders of its documents, and what it computes."""
