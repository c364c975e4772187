"""The built-in tasksets, by name. Nothing is imported until one is asked for."""

BUILT_IN = {
    "gsm8k": "rollpool.tasksets.gsm8k:GSM8K",
    "arithmetic": "rollpool.tasksets.arithmetic:Arithmetic",
}
