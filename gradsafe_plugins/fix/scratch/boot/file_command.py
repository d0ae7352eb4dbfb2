"""Runs in the place of `rm` and its kin, whatever the environment is. Takes the layer's folder and the command."""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.normpath(os.path.join(os.path.abspath(__file__), *[os.pardir] * 5)))

    from gradsafe_plugins.fix.scratch import commands, real
    from gradsafe_plugins.fix.scratch.entering import enter

    home, name, *words = sys.argv[1:]
    enter(home)
    if name != "cd":
        sys.exit(commands.run(name, *words))
    if not (words and os.path.isdir(words[-1])):
        sys.exit(f"cd: no such folder: {' '.join(words)}")
    os.chdir(words[-1])
    sys.stdout.buffer.write(os.fsencode(real.getcwd()))
