"""Everyday words of five letters, for the tasksets that make up their own tasks."""

WORDS = tuple(
    """
    about acorn actor adult agent alarm album angle ankle apple apron arrow attic award bacon badge
    baker basin beach beard bench berry birch blade blank bloom board brain brave bread brick bride
    brook broom brush cabin cable camel candy canoe cargo cedar chain chair chalk charm chest chief
    child cider clock cloud clown coach coast coral couch crane cream crown curve dairy dance delta
    diary dough dozen drain dream dress drift eagle earth elbow empty event fable feast fence ferry
    fever field flame flask fleet flock flood floor flour flute focus forge frame frost fruit ghost
    giant glass globe glove goose grain grape grass guard guest habit heart hedge hinge honey horse
    hotel house image index ivory jelly jewel judge juice kayak knife label lemon level light linen
    lodge lunch magic mango maple march medal melon metal money month motor mouse music nerve night
    noise north novel nurse ocean olive onion orbit otter paint panel paper party peach pearl pedal
    piano pilot plank plant plate porch pound prize quart queen quiet quilt radio raven ridge river
    roast robin rough round salad scale scarf shade sheep shelf shirt shore skate slope smoke snail
    sound spice spoon stamp steam stone storm stove sugar swamp table thorn thumb tiger toast torch
    towel tower trail train trout trunk tulip uncle union value voice wagon watch water whale wheat
    wheel witch woman world wrist yacht yeast young zebra
    """.split()  # noqa: SIM905
)
