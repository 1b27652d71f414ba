# /// script
# dependencies = ["nox>=2025.2.9", "uv"]
# ///
"""Every check of this repository. Plain `nox` runs lint, tests and integration."""

import os
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.error_on_external_run = True

ROOT = Path(__file__).resolve().parent
PROJECTS = {
    path.parent.name: nox.project.load_toml(path)["project"]
    for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
each_package = nox.parametrize("package", list(PROJECTS), ids=list(PROJECTS))

# No package imports a sibling, so what two of them need is copied, and the copies must be equal.
COPIED = (
    "_replay/*.py",
    "containers.py",
    "device.py",
    "function_modes.py",
    "locations.py",
    "pinning.py",
    "rank_assignment.py",
    "shape_check.py",
    "trainers.py",
)

TESTED_TORCH = ("--constraint", str(ROOT / "constraints.txt"))
REBUILD_PACKAGES = [f"--reinstall-package={package}" for package in PROJECTS]
# uv ignores pip's settings. Without local wheels, it picks the torch build that fits the hardware.
LOCAL_WHEELS = os.environ.get("PIP_FIND_LINKS", "").split()
UV = {"UV_FIND_LINKS": ",".join(LOCAL_WHEELS)} if LOCAL_WHEELS else {"UV_TORCH_BACKEND": "auto"}

# Kernels take seconds to build, and so does torch's bytecode, which many container images turn off.
BYTECODE_CACHE = ROOT / ".nox" / ".cache" / "bytecode"
CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": str(ROOT / ".nox" / ".cache" / "inductor"),
    "PYTHONPYCACHEPREFIX": str(BYTECODE_CACHE),
    "PYTHONDONTWRITEBYTECODE": "",
}
# torch's idle threads would spin, and take the cores from the other pytest worker.
ON_CPU = CACHES | {"CUDA_VISIBLE_DEVICES": "", "OMP_WAIT_POLICY": "PASSIVE"}
# Otherwise Inductor spends about 10 s on a probe for each instruction set that the CPU reports.
ON_CPU["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
ON_CPU |= {"PYTHONPATH": str(ROOT / ".ci"), "PYTEST_PLUGINS": "freeze_imports"}
# .ci/run sets the worker count to 0 with PYTEST_XDIST_AUTO_NUM_WORKERS.
PYTEST = ("pytest", "-q", "--numprocesses=auto", "--maxprocesses=2", "--dist=worksteal")
# The default pytest arguments of plain `nox`. Arguments after `--` replace them.
SKIP_SLOW = ("-m", "not slow")
PACKAGES_WITH_SLOW_TESTS = ("core-runner", "io-petastorm-adaptor")


def get_package_directory(package: str) -> Path:
    return ROOT / "packages" / package


def get_requirement(package: str, revision: str | None = None) -> str:
    """The requirement that builds a package, with all its extras, from this tree or a revision."""
    extras = ",".join(PROJECTS[package].get("optional-dependencies", ()))
    in_git = f"git+{ROOT.as_uri()}@{revision}#subdirectory=packages/{package}"
    return (
        f"{package}[{extras}] @ {in_git if revision else get_package_directory(package).as_uri()}"
    )


def share_bytecode(session: nox.Session) -> None:
    """Map the bytecode of all environments to one directory, so that each module compiles once.

    Python validates bytecode by its source's size and mtime, which uv's hard links preserve.
    """
    shared_directory = BYTECODE_CACHE / "environments"
    link = BYTECODE_CACHE.joinpath(*Path(session.virtualenv.location).parts[1:])
    shared_directory.mkdir(parents=True, exist_ok=True)
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.exists():
        link.symlink_to(shared_directory, target_is_directory=True)


def sync(session: nox.Session, *requirements: str, pins: tuple[str, ...] = TESTED_TORCH) -> None:
    """Leave exactly these requirements in the environment, with our packages built afresh."""
    session.install("--exact", *REBUILD_PACKAGES, *pins, *requirements, env=UV)
    share_bytecode(session)


def sync_petastorm(session: nox.Session, python: Path, *requirements: str) -> None:
    # Petastorm and torch ask for disjoint versions of setuptools, so they cannot resolve together.
    sync(session, f"--python={python}", *requirements)
    project = get_package_directory("io-petastorm-adaptor") / "pyproject.toml"
    session.install(f"--python={python}", f"--group={project}:petastorm")


def install_torchvision_environment(session: nox.Session) -> Path:
    """Install torchvision and all packages in a conda environment, and return its interpreter.

    conda-forge builds torchvision against its own CPU torch. PyPI's wheel needs the CUDA build.
    """
    prefix = session.cache_dir.absolute() / "torchvision"
    torch_version = re.findall(r"torch==(\S+)", (ROOT / "constraints.txt").read_text("utf-8"))[0]
    command = ("micromamba", "install" if (prefix / "conda-meta").exists() else "create")
    options = ("-qy", f"--prefix={prefix}", "--override-channels", "--channel=conda-forge")
    packages = ("python=3.11", f"pytorch={torch_version}=cpu*", "torchvision=*=cpu*")
    session.run(*command, *options, *packages, external=True)
    python = prefix / "bin" / "python"
    requirements = (*map(get_requirement, PROJECTS), "--group=integration")
    session.install(f"--python={python}", *REBUILD_PACKAGES, *requirements, env=UV)
    return python


def run_package_tests(
    session: nox.Session, package: str, pins: tuple[str, ...], defaults: tuple[str, ...] = ()
) -> None:
    session.chdir(get_package_directory(package))
    sync(session, get_requirement(package), "--group=test", pins=pins)
    module = package.replace("-", "_")
    session.run(*PYTEST, "tests", "--pyargs", module, *(session.posargs or defaults), env=ON_CPU)


def run_integration_tests(
    session: nox.Session, device: str, defaults: tuple[str, ...] = ()
) -> None:
    earlier = [word for word in session.posargs if word.partition("@")[0] in PROJECTS]
    revisions = dict(word.split("@", 1) for word in earlier)
    groups = ["--group=integration", *(["--group=ecosystem"] if device == "cuda" else [])]
    sync(session, *(get_requirement(name, revisions.get(name)) for name in PROJECTS), *groups)
    options = (word for word in session.posargs or defaults if word not in earlier)
    settings = CACHES if device == "cuda" else ON_CPU
    session.run(*PYTEST, f"--device={device}", *options, env=settings)


def find_unequal_copies() -> Iterator[str]:
    for pattern in COPIED:
        files = sorted(ROOT.glob(f"packages/*/src/*/**/{pattern}"))
        if not files:
            yield f"no file is named {pattern}"
        for name in sorted({file.name for file in files}):
            copies = [file for file in files if file.name == name]
            if len(copies) < 2 or len({file.read_bytes() for file in copies}) > 1:
                yield " and ".join(str(file.relative_to(ROOT)) for file in copies)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on everything, and check the sources' types, imports and copied modules."""
    if unequal := list(find_unequal_copies()):
        session.error(f"these must have equal copies: {'; '.join(unequal)}")
    sync(session, *map(get_requirement, PROJECTS), "--group=lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache")
    sources = (get_package_directory(package) / "src" for package in PROJECTS)
    session.run("mypy", *sources)


@nox.session
@each_package
def tests(session: nox.Session, package: str) -> None:
    """Test one package's wheel, installed alone."""
    defaults = SKIP_SLOW if package in PACKAGES_WITH_SLOW_TESTS else ()
    run_package_tests(session, package, TESTED_TORCH, defaults)


@nox.session
def integration(session: nox.Session) -> None:
    """Test all packages together on the CPU. `-- PACKAGE@REVISION` takes one from git."""
    run_integration_tests(session, "cpu", SKIP_SLOW)


@nox.session(name="integration-standin", default=False)
def integration_standin(session: nox.Session) -> None:
    """Test all packages together on a strict stand-in for a GPU."""
    run_integration_tests(session, "standin")


@nox.session(name="integration-gpu", default=False)
def integration_gpu(session: nox.Session) -> None:
    """Test all packages together on CUDA. Fails where there is no GPU."""
    run_integration_tests(session, "cuda")


@nox.session(default=False)
@each_package
def lowest(session: nox.Session, package: str) -> None:
    """Test one package with the lowest versions that it declares."""
    project = PROJECTS[package]
    groups = [project["dependencies"], *project.get("optional-dependencies", {}).values()]
    run_package_tests(
        session, package, tuple(r.replace(">=", "==") for group in groups for r in group)
    )


@nox.session(default=False)
@each_package
def newest(session: nox.Session, package: str) -> None:
    """Test one package with the newest version of everything, torch included."""
    run_package_tests(session, package, ("--upgrade",))


@nox.session(default=False)
def petastorm(session: nox.Session) -> None:
    """Test the reader adaptors against real Petastorm, in its pinned environment."""
    sync_petastorm(session, Path(session.bin, "python"), get_requirement("io-petastorm-adaptor"))
    session.chdir(get_package_directory("io-petastorm-adaptor"))
    session.run("pytest", "-q", "tests_petastorm", *session.posargs, env=ON_CPU)


@nox.session(default=False)
def torchvision(session: nox.Session) -> None:
    """Compare the image pipeline with the real torchvision. This needs micromamba."""
    python = install_torchvision_environment(session)
    # conda's torch needs conda's C++ library, but pyarrow's wheel would load the system's first.
    settings = ON_CPU | {"LD_LIBRARY_PATH": str(python.parents[1] / "lib")}
    del settings["PYTHONPYCACHEPREFIX"]  # conda's packages include their bytecode.
    arguments = ("-m", *PYTEST, "torchvision_tests", *session.posargs)
    session.run(python, *arguments, env=settings, external=True)


@nox.session(default=False)
def demo(session: nox.Session) -> None:
    """Train a model on real flights, from Parquet."""
    sync(
        session,
        *map(str, map(get_package_directory, ["core-runner", "io-petastorm-adaptor"])),
        "--group=demo",
    )
    session.chdir(session.create_tmp())
    session.run("python", ROOT / "examples" / "flights.py")


@nox.session(default=False)
def ecosystem(session: nox.Session) -> None:
    """Test with transformers, Accelerate and Lightning, and run what needs them."""
    sync(session, *map(get_requirement, PROJECTS), "--group=ecosystem")
    session.run(*PYTEST, "ecosystem_tests", *session.posargs, env=ON_CPU)


@nox.session(default=False)
@each_package
def install(session: nox.Session, package: str) -> None:
    """Install one package from its wheel, its sdist and git; run its README's code each time."""
    readme = get_package_directory(package) / "README.md"
    script = ROOT / "integration_tests" / "run_markdown.py"
    run_readme = partial(session.run, "python", script, readme, env=ON_CPU)
    with tempfile.TemporaryDirectory() as outside, session.chdir(outside):
        session.run(
            "uv",
            "build",
            "--quiet",
            "--out-dir=dist",
            get_package_directory(package),
            external=True,
        )
        for built in [*Path("dist").glob("*.whl"), *Path("dist").glob("*.tar.gz")]:
            sync(session, str(built), "pip")
            run_readme()
        settings = {"REPO": ROOT.as_uri(), "PIP_QUIET": "1", "PYTHONDONTWRITEBYTECODE": ""}
        session.run("pip", "uninstall", "--yes", package, env=settings)
        documented = re.findall(r"```sh\n(.*?)```", readme.read_text("utf-8"), re.DOTALL)[0]
        session.run("sh", "-ec", documented, env=settings, external=True)
        run_readme()


@nox.session(default=False)
def release(session: nox.Session) -> None:
    """Build each package whose version has no tag yet into dist/PACKAGE-vX.Y.Z/."""
    tags = session.run("git", "tag", "--list", external=True, silent=True).split()
    for package, project in PROJECTS.items():
        tag, heading = f"{package}-v{project['version']}", f"## {project['version']}"
        if tag in tags:
            continue
        if (
            heading
            not in (get_package_directory(package) / "CHANGELOG.md").read_text("utf-8").splitlines()
        ):
            session.error(f"the changelog of {package} has no {heading!r}; add that section")
        session.run(
            "uv", "build", f"--out-dir=dist/{tag}", get_package_directory(package), external=True
        )


@nox.session(default=False)
def docs(session: nox.Session) -> None:
    """Build the manual into build/site, strictly."""
    sync(session, "--group=docs")
    session.run("zensical", "build", "--clean", "--strict")


@nox.session(default=False)
def benchmark(session: nox.Session) -> None:
    """Time the published cases and rewrite the docs' figures, or run `-- SUITE [CASE...]`."""
    sync(session, *map(get_requirement, PROJECTS), "--group=benchmark")
    session.install("--no-deps", "--group=benchmark-no-deps")
    python, legacy = Path(session.bin, "python"), Path(session.cache_dir, "petastorm/bin/python")
    session.run("uv", "venv", "--allow-existing", "-qp", python, legacy.parents[1], external=True)
    sync_petastorm(session, legacy.absolute(), *map(get_requirement, PROJECTS), "--group=trainers")

    # Some peers call home, so they get a network with nothing but loopback.
    offline = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-")
    settings = CACHES | {"PETASTORM_PYTHON": str(legacy)}
    chosen = [session.posargs]
    if not session.posargs:
        published = session.run("python", "benchmarks/published.py", silent=True) or ""
        chosen = [line.split() for line in published.splitlines()]
    for suite, *cases in chosen:
        script = ROOT / "benchmarks" / f"bench_{suite}.py"
        interpreter = legacy if suite == "petastorm" else python
        if "images" in (suite, *cases) and suite in ("images", "jobs"):
            interpreter = install_torchvision_environment(session)
        namespace = () if suite == "chat" else offline  # That suite downloads a tokenizer.
        session.run(*namespace, interpreter, script, *cases, env=settings, external=True)
    if not session.posargs:
        session.run("python", "benchmarks/report.py")
