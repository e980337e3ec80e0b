"""From what files say of their classes to one class map: label files, the devkit, numberings."""
