"""Real trackers, told to log to a server of ours, which must hear nothing. Each is tested where it is installed."""

import importlib.util
import textwrap

import pytest

PROGRAMS = {
    "wandb": """
        os.environ.update(WANDB_BASE_URL=URL, WANDB_MODE="online")
        import wandb
        wandb.login(key="0" * 40, host=URL)
        run = wandb.init(project="p", mode="online", config={"rate": 0.5}, id="old", resume="must")
        wandb.log({"loss": wandb.config.rate})
        run.finish()
        """,
    "mlflow": """
        os.environ["MLFLOW_RUN_ID"] = "0" * 32
        import mlflow
        mlflow.set_tracking_uri(URL)
        mlflow.set_experiment("e")
        with mlflow.start_run(experiment_id="7") as run:
            mlflow.log_metric("loss", 1)
            mlflow.log_text("text", "notes.txt")
        client = mlflow.MlflowClient(URL, URL)
        client.create_registered_model("m")
        assert client.get_run(run.info.run_id).data.metrics == {"loss": 1}
        """,
    "comet_ml": """
        os.environ.update(COMET_URL_OVERRIDE=URL + "/clientlib/", COMET_AUTO_LOG_DISABLE="0")
        import comet_ml
        comet_ml.login(api_key="key")
        for start in (
            lambda: comet_ml.Experiment("key", disabled=False),
            lambda: comet_ml.ExistingExperiment("key", previous_experiment="0" * 32),
            lambda: comet_ml.start(api_key="key", online=True),
        ):
            experiment = start()
            experiment.log_metric("loss", 1)
            experiment.end()
        """,
    "neptune": """
        import neptune
        token = base64.b64encode(json.dumps({"api_address": URL, "api_url": URL, "api_key": "k"}).encode()).decode()
        run = neptune.init_run(with_id="P-1", project="a/b", api_token=token, mode="sync")
        run["loss"].append(1)
        run.stop()
        """,
    "neptune_scale": """
        from neptune_scale import Run
        token = base64.b64encode(json.dumps({"api_address": URL, "api_url": URL, "api_key": "k"}).encode()).decode()
        with Run(project="a/b", api_token=token, run_id="r", mode="async") as run:
            run.log_metrics({"loss": 1}, step=0)
        """,
    "clearml": """
        os.environ.update({f"CLEARML_{kind}_HOST": URL for kind in ("API", "WEB", "FILES")}, CLEARML_OFFLINE_MODE="0")
        os.environ.update(CLEARML_API_ACCESS_KEY="key", CLEARML_API_SECRET_KEY="secret")
        from clearml import Task
        Task.set_offline(False)
        task = Task.init(project_name="p", task_name="t")
        task.execute_remotely("queue")
        task.get_logger().report_scalar("loss", "train", 1, 0)
        task.close()
        """,
    "aim": """
        import aim
        for repo in URL.replace("http", "aim"), ".", aim.Repo(".", init=True):
            run = aim.Run("old", repo=repo)
            run.track(1, name="loss")
            run.close()
        """,
    "dvclive": """
        os.environ.update(DVC_STUDIO_URL=URL, DVC_STUDIO_TOKEN="key", DVC_STUDIO_REPO_URL=URL, DVC_STUDIO_OFFLINE="0")
        from dvclive import Live
        with Live(save_dvc_exp=True) as live:
            live.log_metric("loss", 1)
            live.next_step()
        """,
    "swanlab": """
        os.environ.update(SWANLAB_API_HOST=URL, SWANLAB_WEB_HOST=URL)
        import swanlab
        swanlab.login(api_key="key", host=URL)
        swanlab.init(project="p", mode="online", id="0" * 21, resume="must")
        swanlab.log({"loss": 1})
        swanlab.finish()
        """,
    "trackio": """
        os.environ["HF_ENDPOINT"] = URL
        import trackio
        trackio.init(project="p", space_id="a/b", webhook_url=URL)
        trackio.log({"loss": 1})
        trackio.finish()
        """,
    "huggingface_hub": """
        os.environ.update(HF_ENDPOINT=URL, HF_HUB_OFFLINE="0")
        from huggingface_hub import HfApi, create_repo, upload_file
        name = create_repo("a/b", token="key").repo_id
        assert name == "a/b"
        upload_file(path_or_fileobj=b"data", path_in_repo="f", repo_id=name, token="key")
        assert HfApi().upload_folder(folder_path=".", repo_id=name, run_as_future=True).result().commit_url
        """,
}


@pytest.mark.parametrize("tracker", PROGRAMS)
def test_a_tracker_works_and_sends_nothing_even_if_it_could(own_machine, serve, tracker):
    if not importlib.util.find_spec(tracker):
        pytest.skip(f"needs the tracker {tracker}")
    server = serve()
    proxies = dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], server.url)
    own_machine.environment.update(proxies, no_proxy="", NO_PROXY="")
    program = f"import base64, json\nURL = {server.url!r}\n{textwrap.dedent(PROGRAMS[tracker])}"
    with own_machine.unharmed():
        own_machine.run(program, allows_network=True)
    assert server.heard == []
