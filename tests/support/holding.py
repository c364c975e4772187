def hold(model):
    """Keep every model call waiting until the gate that this returns is opened."""
    gate = model.gate()

    async def script(request):
        await gate.wait()
        return "42"

    model.script = script
    return gate
