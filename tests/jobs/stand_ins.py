"""What the jobs of OpenRLHF, SkyRL and AReaL have in place of GPU packages, trackers and a real model."""

import json
import sys
from importlib.machinery import ModuleSpec

WORDS = ["<pad>", "<eos>", "<unk>", "user", "assistant", "system", *map(str, range(6, 40))]


def _any_name(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return Anything


class _Permissive(type):
    def __getattr__(cls, name):
        return _any_name(name)


class Anything(metaclass=_Permissive):
    """It can be called, subclassed or entered, and does nothing."""

    def __init__(self, *args, **kwargs):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass


class _Finder:
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path=None, target=None):
        if any(name == package or name.startswith(f"{package}.") for package in self.packages):
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        vars(module).update(self.packages.get(module.__name__, {}), __getattr__=_any_name)


def stand_in(packages):
    """Have each package, and all below it, import as the given names and otherwise as `Anything`."""
    sys.meta_path.insert(0, _Finder(packages))


def log(file, **values):
    with open(file, "a") as stream:
        stream.write(json.dumps(values, default=float) + "\n")


def tokenizer():
    """One of Hugging Face's, in which the word "17" is token 17."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for message in messages %}{{ message.role }} {{ message.content }} <eos> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **special)
