"""What all ops share: their description, the splitter, the plan chooser and the costs."""
