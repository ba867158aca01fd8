"""More libraries in one program than protection keys allow."""

import shutil

from harness import BACKEND, VAULT, WORK, Case, directory, plain, protected

COUNT = 64


class Many(Case):
    def test_each_is_kept_from_the_next(self):
        place, libraries, manifests = directory(mode=0o755), [], []
        for number in range(COUNT):
            libraries.append(shutil.copy(WORK / "libvault.so", place / f"libvault{number}.so"))
            manifests.append(place / f"{number}.toml")
            manifests[-1].write_text(VAULT.read_text().replace('vault"', f'vault{number}"').replace(
                "libvault.so", f"libvault{number}.so"))
        command = [WORK / "cell_guards", "many", *libraries]
        self.assert_prints(plain(*command), COUNT, COUNT - 1)
        result = protected(*command, protect=manifests)
        if BACKEND == "pku":
            self.assert_says(result, 3, "vault7 is one too many")
        else:
            self.assert_prints(result, COUNT, 0)
