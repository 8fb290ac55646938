from django import forms

from console.ui.forms import SectionedForm, reporting_bad_input
from console.workloads.models import StoredWorkload


class WorkloadForm(SectionedForm, forms.ModelForm):
    class Meta:
        model = StoredWorkload
        fields = ["name", "prompt_tokens", "output_tokens", "shared_prefix_tokens", "api"]
        help_texts = {
            "prompt_tokens": "A count (256), a range (64..512), or lognormal:MEDIAN,LONGEST. "
            "The chat template counts towards it.",
            "output_tokens": "Written the same way. The server is asked for exactly this many.",
            "shared_prefix_tokens": "The start that all of a run's prompts share, such as a system prompt. "
            "At 0, no prompt hits the prefix cache.",
            "api": "A model with no chat template needs Completions.",
        }

    def _post_clean(self) -> None:
        super()._post_clean()  # type: ignore[misc]
        if not self.errors:
            with reporting_bad_input(self):
                self.instance.workload.check()
