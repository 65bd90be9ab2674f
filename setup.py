from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="step-budget",
    version="0.3.0",
    description="Train Keras models to a time target and a time budget.",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["budget*", "tpu*"]),
    package_data={"budget": ["py.typed"], "tpu": ["py.typed"], "tpu.tasks": ["digits.*"]},
    install_requires=[
        "absl-py>=2",
        "fsspec>=2024.6",
        "keras>=3.11,<4",
        "matplotlib>=3.7",
        "ml-dtypes>=0.4",
        "numpy>=1.26",
        "rich>=13",
        "tensorboard>=2.20",
        "tensorflow>=2.20",
    ],
    extras_require={
        # What TensorFlow's own client for the Cloud TPU API imports. The same client as a package,
        # cloud-tpu-client, pins Google libraries that are too old for gcsfs and Orbax.
        "cloud": ["google-api-python-client>=2", "oauth2client"],
        "test": [
            *("grain", "jax", "optuna", "scipy", "pyte", "pytest>=8", "pytest-xdist"),
            # Emulators of S3 and Cloud Storage, and their clients.
            *("moto[s3]", "flask", "flask-cors", "s3fs", "gcp-storage-emulator", "gcsfs"),
        ],
        # Keras on JAX imports SciPy, which JAX has not brought along since 0.12.
        "jax": ["jax>=0.10", "orbax-checkpoint>=0.12", "scipy"],
        "cuda": ["tensorflow[and-cuda]"],
        "jax-cuda": ["jax[cuda12]>=0.10", "orbax-checkpoint>=0.12", "scipy"],
        "gcs": ["gcsfs"],
        "s3": ["s3fs"],
        "lint": ["import-linter>=2.16", "mypy", "ruff"],
    },
    entry_points={
        "console_scripts": [
            "step-budget = tpu.train:run",
            "step-budget-control = budget.control.command:run",
            "step-budget-report = budget.report.command:run",
        ]
    },
)
