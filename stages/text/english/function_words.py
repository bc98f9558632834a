"""The small words of English, which show where a phrase begins and ends."""

from .tables import words

CONJUNCTIONS = words(
    "and but or nor so yet because although though while whereas when whenever where which who whom whose that if "
    "unless until since how why what whether"
)
PREPOSITIONS = words(
    "about above across after against along among around as at before behind below between by despite during for "
    "from in including inside into like near on onto over such than through throughout to toward towards under "
    "using via with within without due"
)
AUXILIARIES = words(
    "am is are was were be been has have had do does did can could may might must shall should will would"
)
DETERMINERS = words(
    "a an the my your his her its our their this these those some any each every many most no not very i you he she "
    "it we they there i'm i'd i'll it's you're you'll"
)
FUNCTION_WORDS = CONJUNCTIONS | PREPOSITIONS | AUXILIARIES | DETERMINERS | {"of"}
