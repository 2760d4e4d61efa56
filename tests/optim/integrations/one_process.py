"""Run by test_recipes.py: each recipe trains as with torch's AdamW, and a resumed run has an unbroken one's bits."""

import sys
from pathlib import Path

import accelerate
import datasets
import lightning
import omegaconf
import tokenizers
import torch
import transformers
import trl

import opbuild
from tests import adam
from tests.optim.integrations import recipes

FOLDER = Path(sys.argv[1])
BATCHES = [adam.noise(seed, 4, 6) for seed in range(6)]


def linear(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Linear(6, 3)


def compare(unbroken, resumed, with_torch):
    """Each is a model."""
    adam.assert_same_bits(resumed.parameters(), unbroken.parameters())
    torch.testing.assert_close(unbroken.state_dict(), with_torch.state_dict(), rtol=0, atol=2e-6)


def check_trainer(title, make_arguments, width=8, **given):
    def trained(name, resume=None, **how):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=8, hidden_size=width, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
        )
        # Nothing about the optimizer is set: these are the Trainer's own defaults.
        args = make_arguments(FOLDER / title / name, max_steps=6, save_steps=3, use_cpu=True, disable_tqdm=True)
        trainer = recipes.run(title, model=transformers.LlamaForCausalLM(config), args=args, **given, **how)["trainer"]
        trainer.train(resume_from_checkpoint=resume and str(FOLDER / title / resume / "checkpoint-3"))
        assert isinstance(trainer.optimizer.optimizer, opbuild.AdamW) == (not how)
        assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {6}
        assert any("moment_codes" in state for state in trainer.optimizer.state.values()) == ("8-bit" in title)
        return trainer.model

    unbroken, resumed = trained("unbroken"), trained("resumed", resume="unbroken")
    if "8-bit" in title:  # torch has none
        adam.assert_same_bits(resumed.parameters(), unbroken.parameters())
    else:
        compare(unbroken, resumed, trained("torch", with_torch=True))


def check_accelerate():
    def trained(batches, *, seed=0, load=None, save=None, **how):
        accelerator = accelerate.Accelerator(cpu=True)
        made = recipes.run("Accelerate", accelerator=accelerator, model=linear(seed), **how)
        if load:
            accelerator.load_state(load)
        for batch in batches:
            accelerator.backward(made["model"](batch).square().mean())
            made["optimizer"].step()
            made["optimizer"].zero_grad()
        if save:
            accelerator.save_state(save)
        return made["model"]

    trained(BATCHES[:3], save=FOLDER / "accelerate")
    compare(
        trained(BATCHES), trained(BATCHES[3:], seed=1, load=FOLDER / "accelerate"), trained(BATCHES, with_torch=True)
    )


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = linear()

    def training_step(self, batch):
        return self.layer(batch).square().mean()


def check_lightning():
    def trained(epochs, *, load=None, save=None, **how):
        model = recipes.run("Lightning", YourLightningModule=Regression, **how)["Model"]()
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", gradient_clip_val=0.5, **quiet)
        trainer.fit(model, torch.utils.data.DataLoader(BATCHES, batch_size=None), ckpt_path=load)
        assert model.optimizers().defaults["lr"] == 1e-2  # through Lightning's wrapper
        if save:
            trainer.save_checkpoint(save)
        return model

    trained(1, save=FOLDER / "lightning.ckpt")
    compare(trained(2), trained(2, load=FOLDER / "lightning.ckpt"), trained(2, with_torch=True))


def check_hydra():
    def trained(model, batches, *, load=None, target="opbuild.AdamW"):
        config = omegaconf.OmegaConf.create(recipes.block("Hydra", "yaml").replace("opbuild.AdamW", target))
        optimizer = recipes.run("Hydra", config=config, model=model)["optimizer"]
        if load:
            optimizer.load_state_dict(torch.load(load, weights_only=True))
        for batch in batches:
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.save(optimizer.state_dict(), FOLDER / "hydra.pt")
        return model

    resumed = trained(trained(linear(), BATCHES[:3]), BATCHES[3:], load=FOLDER / "hydra.pt")
    compare(trained(linear(), BATCHES), resumed, trained(linear(), BATCHES, target="torch.optim.AdamW"))


check_accelerate()
check_lightning()
check_hydra()
tokens = [(torch.arange(9) * step % 7).tolist() for step in range(1, 33)]
rows = [{"input_ids": row, "labels": row} for row in tokens]
check_trainer("Trainer", transformers.TrainingArguments, dataset=rows)
check_trainer("Trainer with 8-bit moments", transformers.TrainingArguments, width=64, dataset=rows)
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(number): number for number in range(8)}, "7"))
check_trainer(
    "TRL",
    lambda *given, **named: trl.SFTConfig(*given, bf16=False, **named),
    dataset=datasets.Dataset.from_dict({"input_ids": tokens}),
    tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="7"),
)
print("finished")
