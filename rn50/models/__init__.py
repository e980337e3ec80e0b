"""Networks and layers. They know nothing of hosts, files, configs or groups."""
