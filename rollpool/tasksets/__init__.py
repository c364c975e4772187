"""The built-in tasksets, by name. Nothing is imported until one is asked for."""

BUILT_IN = {
    "alphabet-sort": "rollpool.tasksets.alphabet_sort:AlphabetSort",
    "arithmetic": "rollpool.tasksets.arithmetic:Arithmetic",
    "code-golf": "rollpool.tasksets.code_golf:CodeGolf",
    "color-codeword": "rollpool.tasksets.color_codeword:ColorCodeword",
    "gsm8k": "rollpool.tasksets.gsm8k:GSM8K",
    "lean": "rollpool.tasksets.lean:Lean",
    "math": "rollpool.tasksets.math:Math",
    "reverse-text": "rollpool.tasksets.reverse_text:ReverseText",
    "scratchpad": "rollpool.tasksets.scratchpad:Scratchpad",
    "wiki-search": "rollpool.tasksets.wiki_search:WikiSearch",
    "wordle": "rollpool.tasksets.wordle:Wordle",
}
