import pytest


@pytest.fixture(scope="package", autouse=True)
def offline():
    """No tracker may reach a server. Ranks inherit this environment."""
    settings = {
        "DS_ACCELERATOR": "cpu",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "MASTER_ADDR": "127.0.0.1",  # Accelerate asks for it, though the ranks have met through a file.
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "TOKENIZERS_PARALLELISM": "false",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        yield
