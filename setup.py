"""Adds a .pth file to site-packages, which pyproject.toml cannot ask for. All else is declared there."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPth(build_py):
    def run(self):
        super().run()
        # An editable wheel takes nothing from the build folder.
        top = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file("gradsafe_plugins/job/boot/gradsafe-job.pth", top)


setup(cmdclass={"build_py": BuildWithPth})
