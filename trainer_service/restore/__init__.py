"""How a run starts: new, resumed, rewound or from another run, and loading its tensors."""
